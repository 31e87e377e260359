#!/bin/sh
# Prints a C file that defines builtin_image() to return the contents of the given file.
set -eu

test -s "$1"
echo '#include "guest/builtin.h"'
echo 'static const _Alignas(16) unsigned char image[] = {'
od -An -v -tu1 "$1" | sed 's/[0-9][0-9]*/&,/g'
cat <<'END'
};

const void *builtin_image(size_t *size_bytes)
{
    *size_bytes = sizeof(image);
    return image;
}
END
