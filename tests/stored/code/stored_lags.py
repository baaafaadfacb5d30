def encode(rows):
    return rows[["id", "size"]].assign(last=rows.groupby("shop")["id"].shift().fillna(-1))
