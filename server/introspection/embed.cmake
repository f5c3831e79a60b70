# Writes the file `input` to the C file `output`, as the array `name` of `name`_BYTES bytes.
file(READ ${input} hex HEX)
string(REGEX REPLACE "(..)" "0x\\1,\n" bytes ${hex})
file(WRITE ${output} "#include <stddef.h>
const unsigned char ${name}[] = {
${bytes}};
const size_t ${name}_BYTES = sizeof ${name};
")
