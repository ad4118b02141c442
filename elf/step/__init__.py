"""Everything that is traced: the state, the loss, the gradients, the guard and the update. Start with train.py."""
