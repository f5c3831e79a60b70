add_subdirectory(c)
