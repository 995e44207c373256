add_executable(expert_layer ../../examples/expert_layer.cc)
target_link_libraries(expert_layer PRIVATE opforge::opforge)
add_test(NAME example COMMAND expert_layer)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "token 3: experts [0-7] and [0-7]")

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(STATUS "opforge: GoogleTest was not found, so the C++ unit tests are skipped")
  add_test(NAME unit_tests_need_GoogleTest COMMAND "${CMAKE_COMMAND}" -E echo skipped)
  set_tests_properties(unit_tests_need_GoogleTest PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
add_executable(unit_tests ${test_sources})
# The library hides its internals, so the tests link its parts.
get_target_property(parts opforge LINK_LIBRARIES)
target_link_libraries(unit_tests PRIVATE ${parts} opforge_internal GTest::gtest_main)
add_test(NAME unit_tests COMMAND unit_tests)
