/* The names and texts of errors, as CUDA words them. */
#include <cuda.h>
#include <cuda_runtime_api.h>

struct wording {
    int error;
    const char *runtime_name;
    const char *driver_name;
    const char *text;
};

#define WORDING(runtime, driver, text)   \
    {                                    \
        runtime, #runtime, #driver, text \
    }

static const struct wording wordings[] = {
    WORDING(cudaSuccess, CUDA_SUCCESS, "no error"),
    WORDING(cudaErrorInvalidValue, CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    WORDING(cudaErrorMemoryAllocation, CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    WORDING(cudaErrorInitializationError, CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    WORDING(cudaErrorInvalidConfiguration, CUDA_ERROR_UNKNOWN, "invalid configuration argument"),
    WORDING(cudaErrorInsufficientDriver, CUDA_ERROR_UNKNOWN,
            "CUDA driver version is insufficient for CUDA runtime version"),
    WORDING(cudaErrorDevicesUnavailable, CUDA_ERROR_DEVICE_UNAVAILABLE,
            "CUDA-capable device(s) is/are busy or unavailable"),
    WORDING(cudaErrorInvalidDeviceFunction, CUDA_ERROR_UNKNOWN, "invalid device function"),
    WORDING(cudaErrorNoDevice, CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    WORDING(cudaErrorInvalidDevice, CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    WORDING(cudaErrorDeviceUninitialized, CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    WORDING(cudaErrorNoKernelImageForDevice, CUDA_ERROR_NO_BINARY_FOR_GPU,
            "no kernel image is available for execution on the device"),
    WORDING(cudaErrorECCUncorrectable, CUDA_ERROR_ECC_UNCORRECTABLE,
            "uncorrectable ECC error encountered"),
    WORDING(cudaErrorOperatingSystem, CUDA_ERROR_OPERATING_SYSTEM,
            "OS call failed or operation not supported on this OS"),
    WORDING(cudaErrorInvalidResourceHandle, CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    WORDING(cudaErrorSymbolNotFound, CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    WORDING(cudaErrorNotReady, CUDA_ERROR_NOT_READY, "device not ready"),
    WORDING(cudaErrorIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS,
            "an illegal memory access was encountered"),
    WORDING(cudaErrorHostMemoryAlreadyRegistered, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
            "part or all of the requested memory range is already mapped"),
    WORDING(cudaErrorHostMemoryNotRegistered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
            "pointer does not correspond to a registered memory region"),
    WORDING(cudaErrorLaunchFailure, CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    WORDING(cudaErrorNotSupported, CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    WORDING(cudaErrorSystemDriverMismatch, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
            "system has unsupported display driver / cuda driver combination"),
    WORDING(cudaErrorUnknown, CUDA_ERROR_UNKNOWN, "unknown error"),
};

static const struct wording *wording_of(int error)
{
    static const struct wording unknown = {0, "unrecognized error code", NULL,
                                           "unrecognized error code"};
    for (size_t i = 0; i < sizeof wordings / sizeof *wordings; i++)
        if (wordings[i].error == error)
            return &wordings[i];
    return &unknown;
}

const char *cudaGetErrorName(cudaError_t error)
{
    return wording_of((int)error)->runtime_name;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return wording_of((int)error)->text;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
    *pStr = wording_of((int)error)->driver_name;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    const struct wording *wording = wording_of((int)error);
    *pStr = wording->driver_name ? wording->text : NULL;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
