#!/usr/bin/env bash
# Installs a Vulkan loader, a software driver, the validation layers and a shader compiler into .cache/vulkan.
# They come from conda-forge: Debian's are too old for cooperative matrices.
# LLVM's linker comes with them, since Triton 3.4 has none of its own for Radeon kernels.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.cache/vulkan
packages="glslang=16.6.0 spirv-tools spirv-headers mesa-lavapipe=26.2 libvulkan-loader vulkan-validation-layers lld"
[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "The Vulkan tests need micromamba, mamba or conda: https://mamba.readthedocs.io" >&2
  exit 1
fi
rm -rf "$prefix"
# shellcheck disable=SC2086
"$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge $packages
# Only these go on the library path, so that conda's other libraries do not shadow the system's.
mkdir "$prefix/loader"
ln -s ../lib/libvulkan.so.1 ../lib/libstdc++.so.6 "$prefix/loader/"
sed -i.orig "s|\"libVkLayer|\"$prefix/lib/libVkLayer|" "$prefix"/share/vulkan/explicit_layer.d/*.json
echo "$packages" > "$prefix/installed"
