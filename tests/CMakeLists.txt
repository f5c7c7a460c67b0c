foreach(layer base topology plan device transport engine tune group api)
  add_subdirectory(${layer})
endforeach()
