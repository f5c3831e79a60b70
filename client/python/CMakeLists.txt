# The wheel's native part. `pip install` comes here from the top, after compiling. scripts/wheel
# starts here, and names a build that is done.
cmake_minimum_required(VERSION 3.22)
project(stepwell_package LANGUAGES NONE)
set(STEPWELL_BUILD ${CMAKE_BINARY_DIR} CACHE PATH "The build whose library and programs to take")

# The package gets an installation's shape, so that the library finds ../bin/stepwell-server.
# ctypes needs no soname link, and a wheel cannot hold one.
install(PROGRAMS ${STEPWELL_BUILD}/lib/libstepwell.so.${SKBUILD_PROJECT_VERSION}
        DESTINATION stepwell/lib RENAME libstepwell.so COMPONENT python)
install(PROGRAMS ${STEPWELL_BUILD}/bin/stepwell-server ${STEPWELL_BUILD}/bin/stepwell
        DESTINATION stepwell/bin COMPONENT python)

# The server loads OpenBLAS by name, which auditwheel cannot see. So scripts/wheel names the file.
set(STEPWELL_BLAS "" CACHE FILEPATH "An OpenBLAS for the package to carry")
if(STEPWELL_BLAS)
  install(PROGRAMS ${STEPWELL_BLAS} DESTINATION stepwell/lib RENAME libopenblas.so.0
          COMPONENT python)
endif()
