/* The tuner's trials, as a CSV file. */
#pragma once

#include <stdio.h>

#include "common/base/status.h"
#include "server/lead/job/tuner.h"

/* Opens it for appending, and gives an empty one its header. */
FILE *tuning_log_open(const char *path, struct status *status);

/* If it fails, errno says why. */
bool tuning_log_write(FILE *file, const struct trial *trial);
