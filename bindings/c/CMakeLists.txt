# Each operator that c_api.h declares passes its arguments to the flat form of the same name.
set(header "${PROJECT_SOURCE_DIR}/include/opforge/c_api.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
file(READ "${header}" text)
string(REGEX MATCHALL "\nOPFORGE_OPERATOR opforge_[a-z0-9_]+\\([^)]*\\)" declarations "${text}")

set(definitions "#include \"c/adapter.h\"\n#include \"flat.h\"\n")
foreach(declaration IN LISTS declarations)
  string(REGEX MATCH "opforge_([a-z0-9_]+)\\((.*)" _ "${declaration}")
  set(name "${CMAKE_MATCH_1}")
  string(REGEX MATCHALL "[a-z0-9_]+[,)]" arguments "${CMAKE_MATCH_2}")
  list(JOIN arguments " " arguments)
  string(REPLACE ")" "" arguments "${arguments}")
  set(call "opforge::c::call(opforge::flat::${name}, \"${name}(${arguments}")
  if(NOT text MATCHES "struct opforge_${name}_options {\n  size_t size;([^}]*)}")
    string(APPEND definitions "${declaration} {\n  return ${call})\", ${arguments});\n}\n")
    continue()
  endif()
  # The fields of its options come last, and the released form leaves them at their defaults.
  string(REGEX REPLACE "[^;]* ([a-z0-9_]+);\n?" ", \\1" fields "${CMAKE_MATCH_1}")
  string(REPLACE ", " ", known." values "${fields}")
  string(REGEX MATCH "\nOPFORGE_C_API opforge_status[ \n]opforge_${name}_ex\\([^)]*\\)" extended "${text}")
  string(APPEND definitions
    "${declaration} {\n  return opforge_${name}_ex(${arguments}, nullptr);\n}\n"
    "${extended} {\n  opforge_${name}_options known{};\n"
    "  const opforge_status status = opforge::c::read_options(&known, sizeof(known), options, \"${name}(options)\");\n"
    "  return status ? status : ${call}${fields})\", ${arguments}${values});\n}\n")
endforeach()
file(CONFIGURE OUTPUT operators.cc CONTENT "${definitions}")

add_library(opforge_c OBJECT adapter.cc runtime.cc tape.cc "${CMAKE_CURRENT_BINARY_DIR}/operators.cc")
target_include_directories(opforge_c PRIVATE ..)
target_link_libraries(opforge_c PRIVATE opforge_flags)
target_sources(opforge PRIVATE $<TARGET_OBJECTS:opforge_c>)
