#!/usr/bin/env bash
# Builds the native core with stress.cpp, and runs it under each sanitizer. Usage: sanitize.sh [SEED]
set -euo pipefail
cd "$(dirname "$0")/../.."

output=build/sanitize
mkdir -p "$output"

# One translation unit, because parsing the standard headers once per file takes most of the time.
for source in csrc/*.cpp csrc/*/*.cpp tests/native/stress.cpp; do
    [[ $source == csrc/python_* ]] || echo "#include \"$PWD/$source\""
done > "$output/everything.cpp"

build() {
    "${CXX:-c++}" -std=c++17 -O1 -g -ffp-contract=off -Wall -Wextra -Werror \
        -fno-omit-frame-pointer -fno-sanitize-recover=all \
        -fsanitize="$2" -Icsrc "$output/everything.cpp" -o "$output/$1" -pthread -ldl
}

build address address,undefined &
address_build=$!
build thread thread
wait "$address_build"

# Older sanitizers crash on kernels that randomise many address bits. Containers may forbid setarch.
launcher=(env TSAN_OPTIONS=halt_on_error=1)
if setarch -R true 2> /dev/null; then launcher+=(setarch -R); fi

for sanitizer in address thread; do
    echo "== $sanitizer sanitizer"
    timeout 300 "${launcher[@]}" "$output/$sanitizer" "$output" "${1:-0}"
done
