def token_sum(completion_ids, **unused):
    return [sum(ids) % 5 for ids in completion_ids]
