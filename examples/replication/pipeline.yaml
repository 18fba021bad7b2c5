warehouse: lake
tables:
  events:
    from: {path: changes, format: csv, schema: "lsn BIGINT, op STRING, id BIGINT, plan STRING, seats BIGINT"}

  accounts:
    apply_changes: {from: events, keys: [id], sequence_by: lsn, delete_when: op = 'D', except: [op]}

  account_history:
    apply_changes: {from: events, keys: [id], sequence_by: lsn, delete_when: op = 'D', except: [op], scd_type: 2}
