# Builds against an installed Ringfold in both ways that CMake projects do. scripts/nccl-check runs it.
cmake_minimum_required(VERSION 3.16)
project(clients C CXX)

find_package(Ringfold 0.2 REQUIRED)
add_executable(average ../../examples/average.c)
target_link_libraries(average PRIVATE Ringfold::ringfold)
add_executable(average_static ../../examples/average.c)
target_link_libraries(average_static PRIVATE Ringfold::ringfold_static)

# What the modules called FindNCCL.cmake look for under NCCL_ROOT.
find_path(NCCL_INCLUDE_DIR nccl.h PATHS "${NCCL_ROOT}/include" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
find_library(NCCL_LIBRARY nccl PATHS "${NCCL_ROOT}/lib" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
find_library(NCCL_STATIC_LIBRARY nccl_static PATHS "${NCCL_ROOT}/lib" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY OR NOT NCCL_STATIC_LIBRARY)
  message(FATAL_ERROR "\"${NCCL_ROOT}\" does not serve as NCCL_ROOT")
endif()
configure_file(client.cu client.cpp COPYONLY)
add_executable(client "${CMAKE_CURRENT_BINARY_DIR}/client.cpp")
target_include_directories(client PRIVATE "${NCCL_INCLUDE_DIR}")
target_link_libraries(client PRIVATE "${NCCL_LIBRARY}")
