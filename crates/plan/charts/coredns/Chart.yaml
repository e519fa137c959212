apiVersion: v2
name: coredns
description: Cluster DNS
version: 1.0.0
