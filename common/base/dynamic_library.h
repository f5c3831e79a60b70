/* Helps with the libraries that are loaded only when a job needs them: NCCL, cuBLAS and OpenBLAS.
 */
#pragma once

#include <dlfcn.h>
#include <string.h>

#include "common/base/text.h"

/* Looks a function up, and stores it in the function pointer at `function`. It is copied there
 * because ISO C has no cast from dlsym's result to a function pointer. */
static inline bool dynamic_library_find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

struct dynamic_library_error {
    char text[300];
};

/* Returns why this thread's last dlopen() or dynamic_library_find() failed, fit to be shown. */
static inline struct dynamic_library_error dynamic_library_error(void)
{
    struct dynamic_library_error error;
    const char *cause = dlerror();
    text_escape(error.text, sizeof error.text, cause ? cause : "no reason was given");
    return error;
}
