# `cmake --install` gives the package for find_package(opforge), and `--component python` what the
# Python package holds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/opforge")
install(TARGETS opforge EXPORT opforge INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/opforge TYPE INCLUDE)
install(EXPORT opforge NAMESPACE opforge:: FILE opforgeConfig.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(opforgeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/opforgeConfigVersion.cmake" DESTINATION "${package_folder}")

set(in_python DESTINATION lib COMPONENT python EXCLUDE_FROM_ALL)
# A wheel holds no links. Python loads this file first, and its SONAME then satisfies the binding.
install(TARGETS opforge LIBRARY ${in_python} NAMELINK_SKIP)
set(folder "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/lib")
install(CODE "file(RENAME \"${folder}/$<TARGET_FILE_NAME:opforge>\" \"${folder}/libopforge.so\")"
        COMPONENT python EXCLUDE_FROM_ALL)
install(FILES include/opforge/c_api.h ${in_python})
if(TARGET opforge_torch)
  install(TARGETS opforge_torch LIBRARY ${in_python})
else()
  # One left by an earlier build would be loaded, though built for another library.
  install(CODE "file(REMOVE \"${folder}/libopforge_torch.so\")" COMPONENT python EXCLUDE_FROM_ALL)
endif()
