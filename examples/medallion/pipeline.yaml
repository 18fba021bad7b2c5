warehouse: lake
tables:
  bronze:
    from: {path: landing, format: json, file_column: source_file}

  silver:
    sql: |
      SELECT id, CAST(at AS DATE) AS day, lower(shop) AS shop, CAST(amount AS DECIMAL(10, 2)) AS amount
      FROM bronze
    partition_by: [day]
    expect:
      - {name: has_id, check: id IS NOT NULL, on_fail: fail}
      - {name: positive, check: amount > 0, on_fail: quarantine}

  gold:
    sql: SELECT day, shop, count(*) AS orders, sum(amount) AS revenue FROM silver GROUP BY day, shop
    zorder_by: [shop]
