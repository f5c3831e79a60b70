# The wheel's native part. The package gets an installation's shape, so that the library finds
# ../bin/stepwell-server. ctypes needs no soname link, and a wheel cannot hold one.
install(PROGRAMS $<TARGET_FILE:stepwell> DESTINATION stepwell/lib RENAME libstepwell.so
        COMPONENT python)
install(PROGRAMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/stepwell-server
                 ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/stepwell
        DESTINATION stepwell/bin COMPONENT python)
