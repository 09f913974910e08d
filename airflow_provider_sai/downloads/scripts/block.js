// Read chunks of files until the result is nearly full. A block keeps no state, so it can be repeated,
// also under a new lease. It depends only on the language and on machine.exec.
await (async (request) => {
  const BASE64_ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const OUTPUT_OVERHEAD_BYTES = 200;
  const JSON_OVERHEAD_BYTES = 90;
  const MIN_CHUNK_BYTES = 1024;
  const MAX_CHUNK_BYTES = 8 * 1024 * 1024;
  // File bytes per character of output, for incompressible data.
  const MIN_COMPRESSION_RATIO = 0.74;
  const TIME_LIMIT_MS = 100000;
  const startedAt = Date.now();
  const getElapsedMs = () => Date.now() - startedAt;

  // -EncodedCommand takes base64 of UTF-16. The script is ASCII.
  const encodeCommand = (script) => {
    const bytes = [...script].flatMap((character) => [character.charCodeAt(0), 0]);
    let text = "";
    for (let index = 0; index < bytes.length; index += 3) {
      const group = (bytes[index] << 16) | ((bytes[index + 1] || 0) << 8) | (bytes[index + 2] || 0);
      for (let digit = 0; digit < 4; digit++) {
        text += index + digit > bytes.length ? "=" : BASE64_ALPHABET[(group >> (18 - 6 * digit)) & 63];
      }
    }
    return text;
  };

  // Only base64 and numbers are substituted into the script, so a file name can't inject a command.
  const readChunk = async (path, offset, length) => {
    const values = { PATH: path, OFFSET: offset, LENGTH: length };
    const script = request.script.replace(/@(PATH|OFFSET|LENGTH)@/g, (_, name) => values[name]);
    const command = request.shell + (request.isWindows ? encodeCommand(script) : `'${script}'`);
    const result = await machine.exec({ command, timeout: 150000 });
    const output = String(result.stdout || "").trim();
    if (/^(ok|rejected) /.test(output)) return output;
    throw new Error(result.timedOut ? "A command timed out." : `A command failed: ${result.stderr || output}`);
  };

  const chunks = [];
  const buildResult = () => ({ chunks, durationMs: getElapsedMs() });
  let remainingBytes = request.maxResultBytes;
  let maxOutputBytes = request.maxResultBytes;
  for (const [fileIndex, { path, offset: startOffset }] of request.files.entries()) {
    let compressionRatio = MIN_COMPRESSION_RATIO;
    let maxLength = MAX_CHUNK_BYTES;
    let overflowCount = 0;
    for (let offset = startOffset; ; ) {
      const availableBytes = Math.min(remainingBytes, maxOutputBytes) - OUTPUT_OVERHEAD_BYTES;
      const length = Math.min(maxLength, Math.floor(availableBytes * compressionRatio * 0.99));
      const isFull = availableBytes < request.maxResultBytes / 100 || length < MIN_CHUNK_BYTES;
      if (chunks.length && (isFull || getElapsedMs() > TIME_LIMIT_MS)) return buildResult();
      const startMs = getElapsedMs();
      const output = await readChunk(path, offset, Math.max(1, length));
      const isComplete = output.endsWith(" end");
      if (!isComplete || output.length > remainingBytes) {
        if (!isComplete) maxOutputBytes = Math.min(maxOutputBytes, output.length);
        if (length <= 1) throw new Error("A command's output is truncated.");
        const maxScale = isComplete && !overflowCount++ ? 1 : 0.4;
        maxLength = Math.floor(length * Math.min((0.95 * availableBytes) / output.length, maxScale));
        continue;
      }
      chunks.push({ fileIndex, offset, output, startMs, endMs: getElapsedMs() });
      remainingBytes -= output.length + JSON_OVERHEAD_BYTES;
      if (output.startsWith("rejected ")) return buildResult();
      offset += Math.max(1, length);
      if (offset >= Number(output.split(" ", 2)[1])) break;
      // The next chunk may compress less well, so the measured ratio is reduced by 3%.
      compressionRatio = Math.max(MIN_COMPRESSION_RATIO, (0.97 * length) / output.length);
      [maxLength, overflowCount] = [MAX_CHUNK_BYTES, 0];
    }
  }
  return buildResult();
})
