enable_language(C)
foreach(suffix cc c)
  add_executable(expert_layer_${suffix} ../../examples/expert_layer.${suffix})
  target_link_libraries(expert_layer_${suffix} PRIVATE opforge::opforge)
  add_test(NAME example_${suffix} COMMAND expert_layer_${suffix})
  set_tests_properties(example_${suffix} PROPERTIES
                       PASS_REGULAR_EXPRESSION "token 3: experts [0-7] and [0-7]")
endforeach()
set_target_properties(expert_layer_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(expert_layer_c PRIVATE -Wall -Wextra -pedantic-errors)

if(OPFORGE_HAS_SM90)
  add_executable(layouts EXCLUDE_FROM_ALL ../../scripts/layouts.cu)
  target_link_libraries(layouts PRIVATE opforge_internal)
  target_compile_options(layouts PRIVATE -Xcompiler=-O0)
  target_include_directories(layouts SYSTEM PRIVATE "${OPFORGE_CUTE_INCLUDE}")
  set_target_properties(layouts PROPERTIES CUDA_ARCHITECTURES 90a-real
                        RUNTIME_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}>")
endif()

find_package(GTest QUIET)
if(OPFORGE_VENDOR_COMPILER)
  return() # Its objects are not among the parts below.
elseif(NOT GTest_FOUND)
  message(STATUS "opforge: GoogleTest was not found, so the C++ unit tests are skipped")
  add_test(NAME unit_tests_need_GoogleTest COMMAND "${CMAKE_COMMAND}" -E echo skipped)
  set_tests_properties(unit_tests_need_GoogleTest PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
add_executable(unit_tests ${test_sources})
# The library hides its internals, so the tests link its parts.
get_target_property(parts opforge LINK_LIBRARIES)
target_link_libraries(unit_tests PRIVATE opforge_c ${parts} opforge_internal GTest::gtest_main)
add_test(NAME unit_tests COMMAND unit_tests)
