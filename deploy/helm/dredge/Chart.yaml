apiVersion: v2
name: dredge
description: Coordinators and workers for MERGE, OPTIMIZE and backfills on Delta Lake
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
