# Print one chunk of a file as "ok SIZE SHA-256 AGE DATA end", or "rejected REASON end". For Linux and macOS.
# AGE is the milliseconds since the file, or a link to it, last changed, rounded up; "-" if stat fails.
# The script is passed in single quotes, so it must contain none.
# An x is appended to each name, because command substitution would strip its trailing newlines.
reject_request() { echo "rejected $* end"; exit; }
decode_path() {
  full_path=$(printf %s "$1" | base64 --decode; echo x); full_path=${full_path%x}
  case $full_path in /*) ;; *) full_path=$HOME/$full_path;; esac
}
resolve_directory() {
  resolved=$(cd -P -- "$1/" 2>/dev/null && pwd -P && echo x) || return
  resolved=${resolved%?x}; resolved=${resolved%/}
}
# Unlike mtime, ctime is also updated by mv, cp -p and touch. The first form is for GNU, the second for BSD.
update_ctime() {
  ctime=$({ stat -c %Z "$1" || stat -f %c "$1"; } 2>/dev/null) && [ "$ctime" -gt $max_ctime ] && max_ctime=$ctime
}
max_ctime=0
decode_path "@PATH@"
[ -e "$full_path" ] || { full_path=$(printf %sx "$full_path" | LC_ALL=C tr "\134" /); full_path=${full_path%x}; }
[ -e "$full_path" ] || reject_request missing
while [ -L "$full_path" ]; do
  update_ctime "$full_path"
  target=$(readlink "$full_path"; echo x); target=${target%?x}
  case $target in /*) full_path=$target;; *) full_path=${full_path%/*}/$target;; esac
done
[ -d "$full_path" ] && reject_request not_file
resolve_directory "${full_path%/*}" || reject_request missing
file=$resolved/${full_path##*/}
is_allowed=@IS_UNRESTRICTED@
for directory in @DIRECTORIES@; do
  decode_path "$directory"
  resolve_directory "$full_path" && case $file in "$resolved"/*) is_allowed=1;; esac
done
[ $is_allowed = 1 ] || reject_request outside
[ -f "$file" ] || reject_request not_file
[ -r "$file" ] || reject_request unreadable
size=$(($(wc -c < "$file")))
[ $size -le @MAX_FILE_BYTES@ ] || reject_request too_large $size
data=$(tail -c +$((@OFFSET@ + 1)) < "$file" | head -c @LENGTH@ | gzip -c | base64 | tr -d "\n")
hash=-
if [ @OFFSET@ = 0 ] || [ $((@OFFSET@ + @LENGTH@)) -ge $size ]; then
  hash=$({ sha256sum || shasum -a 256; } < "$file" 2>/dev/null)
fi
# Read last, to cover a change during the read.
update_ctime "$file"
age_ms=-
[ $max_ctime = 0 ] || age_ms=$((($(date +%s) - max_ctime + 1) * 1000))
echo "ok $size ${hash%% *} $age_ms $data end"
