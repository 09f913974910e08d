# Print one chunk of a file as "ok SIZE SHA-256 AGE DATA end", or "rejected REASON end". For PowerShell 5.1.
# AGE is the milliseconds since the file, or a link to it, was last written or created.
# Whitespace is omitted because a command line holds 8,191 characters, and each one here takes 2.7 of them.
# blocks.py shortens the names of functions, and of at most 26 variables that start with a lowercase letter.
$ErrorActionPreference='Stop'
$pathClass=[IO.Path]
$linkTimes=@()
function Deny-Request($reason){[Console]::Write("rejected $reason end");exit}
# Resolve the links in every component of a path.
function Resolve-Link($path,$depth){
  $parent=$pathClass::GetDirectoryName($path)
  if(!$parent){return $path}
  if($depth -gt 40){Deny-Request missing}
  $parent=Resolve-Link $parent $depth
  $path=$pathClass::Combine($parent,$pathClass::GetFileName($path))
  $item=Get-Item -LiteralPath $path -Force -EA 0
  if($item.LinkType -notin 'SymbolicLink','Junction'){return $path}
  $script:linkTimes+=,$item.CreationTimeUtc
  Resolve-Link ($pathClass::GetFullPath($pathClass::Combine($parent,@($item.Target)[0]))) ($depth+1)
}
function Resolve-EncodedPath($encoded){
  $path=[Text.Encoding]::UTF8.GetString([Convert]::FromBase64String($encoded))
  try{Resolve-Link ($pathClass::GetFullPath($pathClass::Combine($HOME,$path))) 0}catch{Deny-Request missing}
}
$file=Resolve-EncodedPath '@PATH@'
[datetime[]]$changeTimes=$linkTimes
if([IO.Directory]::Exists($file)){Deny-Request not_file}
if(![IO.File]::Exists($file)){Deny-Request missing}
$directories=@(-split'@DIRECTORIES@'|%{Resolve-EncodedPath $_})
# OneDrive relocates Documents and Desktop.
if(@HAS_DEFAULT_DIRECTORIES@){$directories+='Personal','Desktop'|%{[Environment]::GetFolderPath($_)}|?{$_ -and $_ -ne $HOME}}
$separator=$pathClass::DirectorySeparatorChar
if(!@IS_UNRESTRICTED@ -and !($directories|?{$file.StartsWith($_.TrimEnd($separator)+$separator,'OrdinalIgnoreCase')})){Deny-Request outside}
try{$stream=[IO.File]::Open($file,'Open','Read','ReadWrite')}catch{Deny-Request unreadable}
$size=$stream.Length
if($size -gt @MAX_FILE_BYTES@){Deny-Request "too_large $size"}
$stream.Position=@OFFSET@
$chunk=[IO.BinaryReader]::new($stream).ReadBytes(@LENGTH@)
$compressed=[IO.MemoryStream]::new()
$gzip=[IO.Compression.GZipStream]::new($compressed,[IO.Compression.CompressionMode]'Compress')
$gzip.Write($chunk,0,$chunk.Length)
$gzip.Close()
$hash='-'
if(!@OFFSET@ -or $stream.Position -ge $size){
  $stream.Position=0
  $hash=-join([Security.Cryptography.SHA256]::Create().ComputeHash($stream)|%{$_.ToString('x2')})
}
# Read last, to cover a change during the read. A copy has its source's write time, but a new creation time.
$changeTimes+=[IO.File]::GetLastWriteTimeUtc($file),[IO.File]::GetCreationTimeUtc($file)
[Array]::Sort($changeTimes)
$ageMs=[long]([DateTime]::UtcNow-$changeTimes[-1]).TotalMilliseconds
[Console]::Write("ok $size $hash $ageMs $([Convert]::ToBase64String($compressed.ToArray())) end")
