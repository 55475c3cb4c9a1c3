"""The twin's ``verbs``: a job's sockets, carried by a model of InfiniBand's reliable connection (RC).

TCP cannot be tuned into RC. It doubles its wait up to a second at the least, and resends only what was lost. So each
host gets an interface whose packets are the messages of a queue pair. TCP sees no loss on it, and the queue pair
alone decides how long to wait, what to send again, and when to give up.
"""
