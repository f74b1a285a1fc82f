-- Tells rspamd's rules which domain signed a message that came by IDMX.
-- Load it from rspamd.local.lua:  dofile(rspamd_paths['LOCAL_CONFDIR'] .. '/idmx.lua')

local function signing_domain(task)
  -- Postfix's macro v ends so only at idmx-in, where the bridge's fields come before the sender's.
  local mta = tostring(task:get_request_header('User-Agent') or '')
  if not mta:find('/IDMX$') then
    return nil
  end
  -- Both must agree, in case a header check or an earlier milter has removed one of them.
  local received = (task:get_header('Received') or ''):match('^from (%S+) .* with IDMX id ')
  for _, results in ipairs(task:get_header_full('Authentication-Results') or {}) do
    local domain = results.decoded:match('^%S+; idmx=pass header%.d=(%S+)')
    if domain then
      return domain == received and domain or nil
    end
  end
  return nil
end

rspamd_config:register_symbol({
  name = 'IDMX_PASS',
  description = 'Came by IDMX, signed by this domain',
  group = 'policies',
  score = 0.0,
  callback = function(task)
    local domain = signing_domain(task)
    if domain then
      task:insert_result('IDMX_PASS', 1.0, domain)
    end
  end,
})

require('lua_selectors').register_extractor(rspamd_config, 'idmx_domain', {
  description = 'The domain that signed an IDMX request',
  get_value = function(task)
    return signing_domain(task), 'string'
  end,
})
