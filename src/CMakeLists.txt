# A file's suffix names its tier, so a new kernel, at any depth, needs no change here.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS core/*.cc ops/*.cc)
list(FILTER host_sources EXCLUDE REGEX "(_cpu|no_gpu)\\.cc$")
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS ops/*_cpu.cc)
file(GLOB_RECURSE simt_sources CONFIGURE_DEPENDS arch/simt/*.cu ops/*_simt.cu)
file(GLOB_RECURSE sm80_sources CONFIGURE_DEPENDS ops/*_sm80.cu)
file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS arch/sm90/*.cu ops/*_sm90.cu)

add_library(opforge_flags INTERFACE)
target_include_directories(opforge_flags INTERFACE . ../include)
target_compile_definitions(opforge_flags INTERFACE
  OPFORGE_HAS_X86=${OPFORGE_HAS_X86} OPFORGE_VERSION="${PROJECT_VERSION}"
  OPFORGE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  OPFORGE_CUDA_VERSION="${OPFORGE_CUDA_VERSION}"
  OPFORGE_CUDA_ARCHITECTURES="${OPFORGE_CUDA_ARCHITECTURES}")
target_compile_options(opforge_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-unknown-pragmas;-fno-math-errno;-ffp-contract=fast>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
  "$<$<AND:$<BOOL:${OPFORGE_WERROR}>,$<COMPILE_LANGUAGE:CXX>>:-Werror>"
  "$<$<AND:$<BOOL:${OPFORGE_WERROR}>,$<COMPILE_LANGUAGE:CUDA>>:-Werror=all-warnings>")
if(NOT OPFORGE_GPU_FLOAT16)
  target_compile_definitions(opforge_flags INTERFACE OPFORGE_NO_GPU_FLOAT16)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(opforge_flags INTERFACE OpenMP::OpenMP_CXX)
endif()

add_library(opforge_internal INTERFACE)
target_link_libraries(opforge_internal INTERFACE opforge_flags)
target_compile_definitions(opforge_internal INTERFACE OPFORGE_HAS_SIMT=${OPFORGE_HAS_SIMT}
  OPFORGE_HAS_SM80=${OPFORGE_HAS_SM80} OPFORGE_HAS_SM90=${OPFORGE_HAS_SM90})

add_library(opforge SHARED)
add_library(opforge::opforge ALIAS opforge)
target_include_directories(opforge PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(opforge PUBLIC cxx_std_17)
# Releases only add to the ABI, so this stays as it is.
set_target_properties(opforge PROPERTIES SOVERSION 1)
# Keeps the static CUDA runtime to itself.
target_link_options(opforge PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL,-z,defs>")

function(add_part name)
  add_library(opforge_${name} OBJECT ${ARGN})
  target_link_libraries(opforge_${name} PRIVATE opforge_internal)
  target_link_libraries(opforge PRIVATE opforge_${name})
endfunction()

function(add_isa name)
  add_part(${name} ${cpu_sources})
  target_compile_definitions(opforge_${name} PRIVATE OPFORGE_ISA=${name})
  # GCC interleaves independent chains of vector arithmetic only on request.
  target_compile_options(opforge_${name} PRIVATE ${ARGN}
                         "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
endfunction()

# Order matters: of an inline function that several parts compile, the linker keeps the first copy,
# which must be the one that asks least of the processor.
add_part(host ${host_sources})
if(OPFORGE_VENDOR_COMPILER AND OPFORGE_HAS_SIMT)
  opforge_add_vendor_sources(opforge ${simt_sources})
elseif(OPFORGE_HAS_SIMT)
  add_part(simt ${simt_sources})
else()
  add_part(no_gpu core/no_gpu.cc)
endif()
if(OPFORGE_HAS_SM80)
  add_part(sm80 ${sm80_sources})
  set_target_properties(opforge_sm80 PROPERTIES CUDA_ARCHITECTURES "${OPFORGE_SM80_ARCHITECTURES}")
endif()
if(OPFORGE_HAS_SM90)
  add_part(sm90 ${sm90_sources})
  set_target_properties(opforge_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(opforge_sm90 SYSTEM PRIVATE "${OPFORGE_CUTE_INCLUDE}")
endif()
add_isa(baseline)
if(OPFORGE_HAS_X86)
  add_isa(avx2 -mavx2 -mfma -mf16c)
  # The bfloat16 instructions appear only where asked for, behind a check at run time.
  # GCC 12 warns of uninitialised values inside its own AVX-512 header.
  add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c
          "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
endif()
