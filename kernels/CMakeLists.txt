file(GLOB sources CONFIGURE_DEPENDS *.c rules/*.c)
add_library(stepwell_kernels STATIC ${sources}
  cpu/blas.c cpu/cpu.c cpu/host_limits.c cpu/isa.c cpu/memory.c cpu/portable.c cpu/products.c
  cpu/thread_pool.c)
target_link_libraries(stepwell_kernels PUBLIC stepwell_base m PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# The loops are plain C, left to the vectoriser whatever the build type. No flag here lets the
# compiler change a result: they only free it from keeping errno and the exception flags.
target_compile_options(stepwell_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:C>:-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")
# A sanitizer's checks keep a loop from being vectorised, so its many copies would buy nothing.
if(STEPWELL_SANITIZE)
  target_compile_options(stepwell_kernels PRIVATE "$<$<COMPILE_LANGUAGE:C>:-O2>")
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(stepwell_kernels PRIVATE cpu/avx2.c cpu/avx512.c)
  set_source_files_properties(cpu/avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
  set_source_files_properties(cpu/avx512.c PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mprefer-vector-width=512")
endif()

add_subdirectory(cuda)
