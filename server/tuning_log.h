/* Writes the tuner's trials to the CSV file that --tuning-log names. */
#pragma once

#include <stdio.h>

#include "common/base/status.h"
#include "server/lead/job/tuner.h"

/* Opens the file for appending, and gives an empty one its header. The caller closes it. */
FILE *tuning_log_open(const char *path, struct status *status);

/* Appends one trial. If that fails, errno says why. */
bool tuning_log_write(FILE *file, const struct tuning_trial *trial);
