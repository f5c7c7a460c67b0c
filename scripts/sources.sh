#!/usr/bin/env bash
# Prints the project's C and C++ files, committed or not, from the repository's root.
set -euo pipefail
find bench examples include python src tests -type f \
  \( -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp' \) | sort
