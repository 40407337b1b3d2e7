# Sourced by the other scripts. `environment DIR EXTRAS` makes a virtual environment with the project in it.
environment() {
  local folder=$1 extras=$2 stamp
  stamp="$(cksum < pyproject.toml) $PWD"
  [ -d "$folder" ] || "${PYTHON:-python3}" -m venv "$folder"
  bin=$PWD/$folder/bin
  [ -d "$bin" ] || bin=$PWD/$folder/Scripts
  if [ "$(cat "$folder/installed-$extras" 2>/dev/null)" != "$stamp" ]; then
    echo "Installing into $folder. The first time, torch is a download of several GB." >&2
    "$bin/python" -m pip install --quiet --editable ".[$extras]"
    echo "$stamp" > "$folder/installed-$extras"
  fi
}
