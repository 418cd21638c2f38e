flatgrad_room(graph lean . ON base)
