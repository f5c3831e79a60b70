/* Trains a small classifier through Stepwell, from as many processes as you like:
 *
 *     stepwell local --shards 2 -- stepwell-example-mlp --trainers 2
 *
 * This file only starts the processes; train.c is the one to read. Under a launcher that sets RANK
 * and WORLD_SIZE, the program is just that one rank. */
#define _POSIX_C_SOURCE 200809L

#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <sys/prctl.h>
#include <sys/wait.h>

#include "train.h"

#define USAGE "Usage: stepwell-example-mlp [--trainers N] [--steps N] [--transport auto|grpc]\n"

enum {
    MAX_TRAINERS = 64,
    EXIT_USAGE = 2,
};

static uint32_t read_count(const char *flag, const char *text, uint32_t most)
{
    char *end;
    long long count = strtoll(text, &end, 10);
    if (*end || count < 1 || count > most) {
        fprintf(stderr, "%s: \"%s\" will not do; give a number from 1 to %u\n", flag, text, most);
        exit(EXIT_USAGE);
    }
    return (uint32_t)count;
}

static struct train_settings read_flags(int argc, char **argv)
{
    static const struct option flags[] = {
        {"trainers", required_argument, NULL, 'n'},
        {"steps", required_argument, NULL, 's'},
        {"transport", required_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct train_settings settings = {.world_size = 1, .steps = 300};
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1 || optind < argc;) {
        if (flag == 'n') {
            settings.world_size = read_count("--trainers", optarg, MAX_TRAINERS);
        } else if (flag == 's') {
            settings.steps = read_count("--steps", optarg, UINT32_MAX);
        } else if (flag == 't') {
            settings.transport = optarg;
        } else {
            fputs(USAGE, flag == 'h' ? stdout : stderr);
            exit(flag == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
        }
    }
    return settings;
}

/* Forks before any trainer is opened, since gRPC does not survive a fork. The ranks end with this
 * process, so it can simply return when one fails. */
static bool train_all_ranks(struct train_settings settings)
{
    pid_t parent = getpid();
    for (settings.rank = 0; settings.rank < settings.world_size; settings.rank++) {
        pid_t child = fork();
        if (child < 0) {
            perror("cannot start a trainer");
            return false;
        }
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGTERM);
            exit(getppid() == parent && train(&settings) ? EXIT_SUCCESS : EXIT_FAILURE);
        }
    }
    for (int ending; wait(&ending) > 0;)
        if (ending != 0)
            return false;
    return true;
}

int main(int argc, char **argv)
{
    struct train_settings settings = read_flags(argc, argv);
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool launched = getenv("RANK") || getenv("WORLD_SIZE");
    if (launched)
        settings.world_size = 0;
    bool trained = settings.world_size > 1 ? train_all_ranks(settings) : train(&settings);
    return trained ? EXIT_SUCCESS : EXIT_FAILURE;
}
