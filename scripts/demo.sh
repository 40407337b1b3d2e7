#!/usr/bin/env bash
# Installs Aule into .venv and draws a picture. Arguments go to `aule demo`.
set -euo pipefail
from=$PWD
cd "$(dirname "$0")/.."
source scripts/environment.sh
environment .venv diffusers
cd "$from"
exec "$bin/aule" demo "$@"
