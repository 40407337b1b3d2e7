#!/usr/bin/env bash
# Installs all that the tests need, and runs them. --full adds the exhaustive sweeps; the rest goes to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
environment .venv dev
scripts/vulkan_tools.sh
"$bin/python" scripts/fetch_test_dependencies.py

if ! command -v chromium >/dev/null && ! command -v chromium-browser >/dev/null; then
  if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "The workflow tests need Chromium on the PATH. On Debian: sudo apt-get install chromium" >&2
    exit 1
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
fi
exec "$bin/python" -m pytest --numprocesses=2 --dist=loadgroup "$@"
