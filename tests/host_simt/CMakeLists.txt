# The library with its simt kernels compiled for the host, under AddressSanitizer and UBSan: once as
# each vendor sees them. `cmake --build . --target host_simt` builds them for tests/test_host_simt.py.
add_custom_target(host_simt)
if(NOT OPFORGE_HAS_X86 OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  return()
endif()

set(src "${PROJECT_SOURCE_DIR}/src")
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
get_target_property(host_sources opforge_host SOURCES)
file(GLOB kernel_sources CONFIGURE_DEPENDS "${src}/arch/simt/*.cu" "${src}/ops/*/*_simt.cu")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

add_library(host_simt_host OBJECT ${host_sources})
target_link_libraries(host_simt_host PRIVATE opforge_flags)
target_compile_definitions(host_simt_host PRIVATE OPFORGE_HAS_SIMT=1 OPFORGE_HAS_SM80=0 OPFORGE_HAS_SM90=0)
target_compile_options(host_simt_host PRIVATE -O0)

function(add_kernels name vendor)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE host_simt_as_${vendor})
endfunction()

function(add_runnable name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE opforge_flags host_simt_host opforge_c opforge_baseline
                        opforge_avx2 opforge_avx512)
  target_link_options(${name} PRIVATE ${sanitizers} LINKER:-z,defs)
  set_target_properties(${name} PROPERTIES PREFIX "" LINKER_LANGUAGE CXX
                        LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/host_simt>")
  add_dependencies(host_simt ${name})
endfunction()

# A fault for the tests to find: a reduction that takes a warp for 32 lanes, in the norms alone.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${src}/arch/simt/math.cuh")
file(READ "${src}/arch/simt/math.cuh" text)
string(REPLACE "distance = kWarpSize / 2" "distance = 16" text "${text}")
file(CONFIGURE OUTPUT planted/arch/simt/math.cuh CONTENT "${text}" @ONLY)

function(add_vendor vendor card lanes)
  add_library(host_simt_as_${vendor} INTERFACE)
  target_link_libraries(host_simt_as_${vendor} INTERFACE opforge_flags)
  target_include_directories(host_simt_as_${vendor} INTERFACE . include ../cpp)
  target_compile_definitions(host_simt_as_${vendor} INTERFACE ${ARGN} OPFORGE_SIMT_ON_HOST
    HOST_SIMT_CARD=${card} HOST_SIMT_LANES=${lanes}
    OPFORGE_HAS_SIMT=1 OPFORGE_HAS_SM80=0 OPFORGE_HAS_SM90=0)
  # Kernels move values as words of another type, and compare ints with threadIdx.
  target_compile_options(host_simt_as_${vendor} INTERFACE ${sanitizers} -O1 -g1 -fno-strict-aliasing
                         -Wno-sign-compare -Wno-maybe-uninitialized)

  add_kernels(${vendor}_kernels ${vendor} ${kernel_sources} fibre.cc scheduler.cc)
  set(kernels "$<TARGET_OBJECTS:${vendor}_kernels>")
  add_runnable(${vendor} ${kernels})

  add_kernels(${vendor}_planted_norms ${vendor} "${src}/ops/norm/norm_simt.cu")
  target_include_directories(${vendor}_planted_norms BEFORE PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/planted")
  add_runnable(${vendor}_planted $<TARGET_OBJECTS:${vendor}_planted_norms>
               "$<FILTER:${kernels},EXCLUDE,/norm_simt>")
endfunction()

add_vendor(nvidia kL4 32)
add_vendor(corex kBiV100 64 OPFORGE_COREX)
add_vendor(maca kC500 64 OPFORGE_MACA)
