#include "client/core/requests.h"
#include "client/core/trainer_state.h"
