opforge_find_python_package(torch_root torch)
if(NOT EXISTS "${torch_root}/include/torch/csrc/stable/version.h")
  message(STATUS "opforge: '${Python_EXECUTABLE}' has no PyTorch 2.10 or later, "
                 "so Python will call through ctypes")
  return()
endif()

set(reader "${PROJECT_SOURCE_DIR}/python/opforge/_native/declarations.py")
set(header "${PROJECT_SOURCE_DIR}/include/opforge/c_api.h")
add_custom_command(OUTPUT operators.inc DEPENDS "${reader}" "${header}" VERBATIM
                   COMMAND "${Python_EXECUTABLE}" -I "${reader}" "${header}" operators.inc)

add_library(opforge_torch MODULE adapter.cc operators.cc operators.inc)
# The stable ABI of 2.10: one binary loads under that release and every later one.
target_compile_definitions(opforge_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(opforge_torch PRIVATE -Wall -Wextra "$<$<BOOL:${OPFORGE_WERROR}>:-Werror>")
target_include_directories(opforge_torch PRIVATE .. "${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(opforge_torch SYSTEM PRIVATE "${torch_root}/include")
target_link_directories(opforge_torch PRIVATE "${torch_root}/lib")
target_link_libraries(opforge_torch PRIVATE opforge torch_cpu ${CMAKE_DL_LIBS})
# `import torch` has loaded libtorch_cpu by the time this is.
set_target_properties(opforge_torch PROPERTIES INSTALL_RPATH "$ORIGIN")
