/* The tuner's trials, as a CSV file. */
#pragma once

#include <stdio.h>

#include "common/status.h"
#include "server/core/lead/tuner.h"

/* Opens it for appending, and gives an empty one its header. */
FILE *tuning_log_open(const char *path, struct status *status);

/* Fits `struct tuner_setup`. */
void tuning_log_write(void *file, const struct trial *trial);
