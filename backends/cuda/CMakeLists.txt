flatgrad_room(cuda -O1 absent ON compile)
