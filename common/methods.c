#include "common/methods.h"

#include "stepwell/v1/state.pb-c.h"
#include "stepwell/v1/training.pb-c.h"

#define FRAMES(path)                                                                   \
    {                                                                                  \
        "/stepwell.v1." path, &wire__frame__descriptor, &wire__frame__descriptor, true \
    }

#define STATE(path, name)                                                \
    {                                                                    \
        "/stepwell.v1.State/" path, &wire__##name##_request__descriptor, \
            &wire__##name##_response__descriptor, false                  \
    }

const struct rpc_method METHOD_CONTROL = FRAMES("Training/Control");
const struct rpc_method METHOD_EXCHANGE = FRAMES("Training/Exchange");
const struct rpc_method METHOD_FOLLOW = FRAMES("Cluster/Follow");

const struct rpc_method METHOD_GET_STATUS = STATE("GetStatus", get_status);
const struct rpc_method METHOD_LIST_TENSORS = STATE("ListTensors", list_tensors);
const struct rpc_method METHOD_READ_TENSOR = STATE("ReadTensor", read_tensor);
const struct rpc_method METHOD_DELETE_JOB = STATE("DeleteJob", delete_job);
