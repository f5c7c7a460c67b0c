foreach(layer base topology plan device transport engine tune group api cli)
  add_subdirectory(${layer})
endforeach()
