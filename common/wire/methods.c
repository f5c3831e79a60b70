#include "common/wire/methods.h"

#include "stepwell/v1/state.pb-c.h"
#include "stepwell/v1/training.pb-c.h"

#define METHOD(path, request, response, streams_requests)                                      \
    {                                                                                          \
        "/stepwell.v1." path, &wire__##request##__descriptor, &wire__##response##__descriptor, \
            streams_requests                                                                   \
    }
#define FRAMES(path) METHOD(path, frame, frame, true)
#define STATE(name, request, response) METHOD("State/" name, request##_request, response, false)

const struct rpc_method METHOD_CONTROL = FRAMES("Training/Control");
const struct rpc_method METHOD_EXCHANGE = FRAMES("Training/Exchange");
const struct rpc_method METHOD_FOLLOW = FRAMES("Cluster/Follow");

const struct rpc_method METHOD_GET_STATUS = STATE("GetStatus", get_status, get_status_response);
const struct rpc_method METHOD_LIST_TENSORS =
    STATE("ListTensors", list_tensors, list_tensors_response);
const struct rpc_method METHOD_READ_TENSOR = STATE("ReadTensor", read_tensor, read_tensor_response);
const struct rpc_method METHOD_GET_GRADIENT_NORMS =
    STATE("GetGradientNorms", get_gradient_norms, get_gradient_norms_response);
const struct rpc_method METHOD_CONSOLIDATE = STATE("Consolidate", consolidate, state_part);
const struct rpc_method METHOD_RESTORE =
    METHOD("State/Restore", state_part, restore_response, true);
const struct rpc_method METHOD_DELETE_JOB = STATE("DeleteJob", delete_job, delete_job_response);
const struct rpc_method METHOD_SAVE_CHECKPOINT =
    STATE("SaveCheckpoint", save_checkpoint, checkpoint);
const struct rpc_method METHOD_LIST_CHECKPOINTS = STATE("ListCheckpoints", checkpoints, checkpoint);
const struct rpc_method METHOD_VERIFY_CHECKPOINTS =
    STATE("VerifyCheckpoints", checkpoints, checkpoint);
const struct rpc_method METHOD_RESTORE_CHECKPOINT =
    STATE("RestoreCheckpoint", restore_checkpoint, restore_response);
const struct rpc_method METHOD_DELETE_CHECKPOINTS =
    STATE("DeleteCheckpoints", delete_checkpoints, checkpoint);
