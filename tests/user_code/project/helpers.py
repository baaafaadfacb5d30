def flat(column):
    return column.squeeze(1)
