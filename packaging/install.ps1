# Installs Surefoot for this user, on Windows, and adds its folder to the user's PATH. It needs no administrator.
#
#   SUREFOOT_INSTALL_DIR    where the binary goes, in place of %LOCALAPPDATA%\Programs\Surefoot; PATH then stays as it is
#   SUREFOOT_DOWNLOAD_URL   a mirror of the release's files

# A block of its own leaves the preferences of a shell that runs this through `iex` as they were.
& {
    $ErrorActionPreference = 'Stop'
    # Windows PowerShell downloads many times slower while it shows progress.
    $ProgressPreference = 'SilentlyContinue'

    # packaging/pack fills these in.
    $release = '@URL@'
    $checksums = '@CHECKSUMS@'

    if ($checksums -notmatch '(?m)^(\w{64})  (surefoot-x86_64-pc-windows-\w+)\.zip\r?$') {
        throw 'Cannot install Surefoot: this release has no binary for Windows.'
    }
    $expected, $name = $Matches[1], $Matches[2]
    if ($env:SUREFOOT_DOWNLOAD_URL) { $release = $env:SUREFOOT_DOWNLOAD_URL }
    $folder = $env:SUREFOOT_INSTALL_DIR
    if (-not $folder) { $folder = Join-Path $env:LOCALAPPDATA 'Programs\Surefoot' }

    $work = [IO.Directory]::CreateDirectory((Join-Path ([IO.Path]::GetTempPath()) "surefoot-$([Guid]::NewGuid())")).FullName
    try {
        $archive = Join-Path $work 'archive.zip'
        Invoke-WebRequest -UseBasicParsing -Uri "$release/$name.zip" -OutFile $archive
        if ((Get-FileHash -Algorithm SHA256 -LiteralPath $archive).Hash -ne $expected) {
            throw "Cannot install Surefoot: $release/$name.zip has the wrong checksum, and was thrown away."
        }
        Expand-Archive -LiteralPath $archive -DestinationPath $work
        $folder = (New-Item -ItemType Directory -Force -Path $folder).FullName
        $binary = Join-Path $folder 'surefoot.exe'
        Move-Item -Force -LiteralPath (Join-Path $work "$name/surefoot.exe") -Destination $binary
    } finally {
        Remove-Item -Recurse -Force -LiteralPath $work
    }
    Write-Output "Installed Surefoot as $binary."

    if (-not $env:SUREFOOT_INSTALL_DIR) {
        # .NET's own call for PATH would expand the variables in it for good.
        $key = [Microsoft.Win32.Registry]::CurrentUser.OpenSubKey('Environment', $true)
        $entries = @($key.GetValue('Path', '', 'DoNotExpandEnvironmentNames') -split ';' | Where-Object { $_ })
        if ($entries -notcontains $folder) {
            $key.SetValue('Path', (($entries + $folder) -join ';'), 'ExpandString')
            # Removing a variable that is not there is the plainest way to tell running programs of the change.
            [Environment]::SetEnvironmentVariable('SUREFOOT_INSTALLING', [NullString]::Value, 'User')
            $env:Path += ";$folder"
        }
        Write-Output 'Run surefoot to see the models that fit this machine.'
    }
}
