stoker_add_subfolders()
