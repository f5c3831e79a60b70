/* The functions that libFuzzer calls, which pass its inputs to the target that is linked in. */
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The last argument is either the folder of a corpus or one input to replay. */
int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    const char *last = (*arguments)[*count - 1];
    struct stat about;
    if (stat(last, &about) == 0 && S_ISDIR(about.st_mode))
        corpus_set_folder(last);
    target_prepare();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    target_run((struct input){data, size});
    return 0;
}
