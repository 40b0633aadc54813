# Builds the package outside the environment, to test the native code in another form.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
python=$PWD/.venv/bin/python

# build FOLDER CMAKE_OPTION...: leaves the package in FOLDER/foredraft, and test models beside it.
build() {
  local folder=$1
  shift
  PATH=$PWD/.venv/bin:$PATH
  cmake -S . -B "$folder/cmake" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$python" \
    -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" "$@"
  cmake --build "$folder/cmake"
  rm -rf "$folder/foredraft" "$folder/families"
  cp -r src/foredraft "$folder"
  cp "$folder"/cmake/_native*.so "$folder/foredraft/_native.so"
  export FOREDRAFT_TEST_FAMILIES=$folder/families
  PYTHONPATH=tests "$python" -m support.families "$FOREDRAFT_TEST_FAMILIES"
}
