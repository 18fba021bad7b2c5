# The log outlives a VACUUM, so no table keeps statistics on the column that may have to be erased.
warehouse: lake
tables:
  bronze:
    from: {path: landing, format: json, schema: "id BIGINT, email STRING, amount BIGINT", on_malformed: quarantine}
    properties:
      delta.dataSkippingStatsColumns: id
      delta.enableChangeDataFeed: true
      delta.enableDeletionVectors: true

  silver:
    sql: SELECT id, lower(email) AS email, amount FROM bronze
    expect:
      - {name: positive, check: amount > 0, on_fail: quarantine}
    properties:
      delta.dataSkippingStatsColumns: id
      delta.enableChangeDataFeed: true

  gold:
    sql: SELECT email, sum(amount) AS spent FROM silver GROUP BY email
    properties:
      delta.dataSkippingStatsColumns: spent
