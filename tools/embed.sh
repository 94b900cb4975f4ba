#!/bin/sh
# Prints a file's bytes as the inside of a C initializer.
set -eu
od -An -v -tu1 "$1" | sed 's/[0-9][0-9]*/&,/g'
