// Evaluates one block per input line. As in the REPL of Sai, `machine` is defined and Node globals are not.
const { spawnSync } = require("node:child_process");
const vm = require("node:vm");

(async () => {
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const { code, env, shell, maxOutputLength } = JSON.parse(line);
    const commands = [];
    const exec = async ({ command }) => {
      commands.push(command);
      const child = spawnSync(shell, ["-c", command], { env, cwd: env.HOME, encoding: "utf8", maxBuffer: 1 << 28 });
      const stdout = child.stdout.slice(0, maxOutputLength ?? Infinity);
      return { stdout, stderr: child.stderr, exitCode: child.status, timedOut: false };
    };
    let block;
    try {
      block = { result: await vm.runInNewContext(`(async () => (${code}))()`, { machine: { exec } }) };
    } catch (error) {
      block = { error: { kind: "exception", message: error.message } };
    }
    console.log(JSON.stringify({ block, commands }));
  }
})();
