"""Makes a repeated call cheap, by recording what the ordinary code does and replaying that.

The second call with a signature runs on stand-ins for its arrays and integers. What it computes from lengths,
strides and addresses becomes a tape of integer instructions, and each comparison a guard. A later call runs
the tape in machine code. If a guard fails, the ordinary code runs again, and its path joins the tape.
"""
