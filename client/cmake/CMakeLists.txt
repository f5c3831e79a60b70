# Installs libstepwell and its header, and what CMake and pkg-config need to find them. Paths are
# relative to the installed files, so an installation can be moved.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stepwell)

install(TARGETS stepwell EXPORT stepwell INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ../include/stepwell.h TYPE INCLUDE)

# The library shows none of its dependencies, so its exported target is all the package there is.
install(EXPORT stepwell NAMESPACE stepwell:: FILE stepwell-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(stepwell-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES stepwell-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/stepwell-config-version.cmake
  DESTINATION ${package_dir})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(stepwell.pc.in stepwell.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/stepwell.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
