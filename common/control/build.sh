#!/bin/sh
# Prints a digest of the programs' source under the folder $1, and of the compiler's name, $2.
set -eu
cd "$1"
{
    echo "$2"
    find common coordinator cuda gend shardd traind \
        \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
        LC_ALL=C sort -z | xargs -0 cat
} | sha256sum | cut -c 1-12
