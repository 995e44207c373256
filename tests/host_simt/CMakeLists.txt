# The library with its simt kernels compiled for the host, under AddressSanitizer and UBSan: once as
# each vendor sees them. `cmake --build . --target host_simt` builds them for tests/test_host_simt.py.
add_custom_target(host_simt)
if(NOT OPFORGE_HAS_X86 OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  return()
endif()

set(src "${PROJECT_SOURCE_DIR}/src")
set(tiers OPFORGE_HAS_SIMT=1 OPFORGE_HAS_SM80=0 OPFORGE_HAS_SM90=0)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
get_target_property(host_sources opforge_host SOURCES)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS "${src}/arch/simt/*.cu" "${src}/ops/*_simt.cu")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

add_library(host_simt_host OBJECT ${host_sources})
target_link_libraries(host_simt_host PRIVATE opforge_flags)
target_compile_definitions(host_simt_host PRIVATE ${tiers})
target_compile_options(host_simt_host PRIVATE -O0)

# One library. It compiles SOURCES, and takes the other kernels from BASE.
function(add_variant name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "CARD;LANES;BASE" "DEFINES;INCLUDES;SOURCES")
  set(objects ${name}_kernels)
  add_library(${objects} OBJECT ${arg_SOURCES})
  target_link_libraries(${objects} PRIVATE opforge_flags)
  target_include_directories(${objects} BEFORE PRIVATE ${arg_INCLUDES} . include ../cpp)
  target_compile_definitions(${objects} PRIVATE ${tiers} ${arg_DEFINES} OPFORGE_SIMT_ON_HOST
                             HOST_SIMT_CARD=${arg_CARD} HOST_SIMT_LANES=${arg_LANES})
  # Kernels move values as words of another type, and nvcc has none of these warnings.
  target_compile_options(${objects} PRIVATE ${sanitizers} -Og -g1 -fno-strict-aliasing
    -Wno-sign-compare -Wno-maybe-uninitialized -Wno-missing-field-initializers -Wno-class-memaccess)

  add_library(${name} MODULE $<TARGET_OBJECTS:${objects}>)
  if(arg_BASE)
    list(TRANSFORM arg_SOURCES REPLACE ".*/" "/")
    list(JOIN arg_SOURCES "|" own)
    target_sources(${name} PRIVATE "$<FILTER:$<TARGET_OBJECTS:${arg_BASE}_kernels>,EXCLUDE,${own}>")
  endif()
  target_link_libraries(${name} PRIVATE opforge_flags host_simt_host opforge_c opforge_baseline
                        opforge_avx2 opforge_avx512)
  target_link_options(${name} PRIVATE ${sanitizers} LINKER:-z,defs)
  set_target_properties(${name} PROPERTIES PREFIX "" LINKER_LANGUAGE CXX
                        LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/host_simt>")
  add_dependencies(host_simt ${name})
endfunction()

set(as_nvidia CARD kL4 LANES 32)
set(as_maca CARD kC500 LANES 64 DEFINES OPFORGE_MACA)
add_variant(nvidia ${as_nvidia} SOURCES ${kernel_sources} fibre.cc scheduler.cc)
add_variant(maca ${as_maca} SOURCES ${kernel_sources} fibre.cc scheduler.cc)

# CoreX differs from MACA in its card and in how a warp votes.
set(differing "${src}/arch/simt/gpu.cu")
foreach(source IN LISTS kernel_sources)
  file(STRINGS "${source}" votes REGEX "ballot")
  if(votes)
    list(APPEND differing "${source}")
  endif()
endforeach()
add_variant(corex CARD kBiV100 LANES 64 DEFINES OPFORGE_COREX BASE maca SOURCES ${differing})

# A fault for the tests to find: a reduction in moe_topk that takes a warp for 32 lanes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${src}/arch/simt/math.cuh")
file(READ "${src}/arch/simt/math.cuh" text)
string(REPLACE "distance = kWarpSize / 2" "distance = 16" text "${text}")
file(CONFIGURE OUTPUT planted/arch/simt/math.cuh CONTENT "${text}" @ONLY)
foreach(base nvidia maca)
  add_variant(${base}_planted ${as_${base}} BASE ${base} INCLUDES "${CMAKE_CURRENT_BINARY_DIR}/planted"
              SOURCES "${src}/ops/moe/topk_simt.cu")
endforeach()
